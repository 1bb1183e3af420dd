"""The privacy audit: attacks on the transcript of a federation simulated in this process."""

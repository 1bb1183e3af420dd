"""The workflows behind the commands: reading input, training or predicting, and saving output."""

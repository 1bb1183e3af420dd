"""Construction of the feature maps on which the GLM is fitted."""

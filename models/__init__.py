"""Trained model classes, their prediction code, and the model file format.

Most arrays are row-major, with shape `(row_count, feature_count)`. `EncodedFeatures`, the output
of a `FeatureMap` and the `bins` input of the trees are feature-major, with shape
`(feature_count, row_count)`.
"""

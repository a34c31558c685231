"""The float experts' GEMMs for Hopper, in Gluon."""

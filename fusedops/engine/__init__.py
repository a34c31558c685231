"""A small inference engine that composes the ops."""

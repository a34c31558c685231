"""A request on the host: prompt checks, chat templates, detokenizing and stop conditions."""

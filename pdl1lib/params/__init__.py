"""The parameters of a study: one strict schema, read from YAML by `pdl1lib.run.params_files`."""

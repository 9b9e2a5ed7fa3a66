from archive_fixtures import radio_cages, radio_directory, usm_directory, usm_mixtures  # noqa: F401

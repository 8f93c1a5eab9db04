"""One module a subcommand. Each imports torch only once its input has been checked."""

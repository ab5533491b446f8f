"""The project's own speed targets and tile searches. They are not in the wheel."""

"""Programs for developers. They run from a checkout and are not in the wheel."""

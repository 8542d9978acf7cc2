"""Which features and which network tell patients from controls, and how well."""

__version__ = "0.2.0"

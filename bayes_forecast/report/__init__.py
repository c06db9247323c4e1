"""Results as terminal text, figures, tables and pages."""

"""The plain types that every other layer shares."""

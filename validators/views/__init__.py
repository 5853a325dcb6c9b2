"""One function for each reading command, which presents its record as a document for validators/reports."""

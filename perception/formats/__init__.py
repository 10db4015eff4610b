"""The only readers and writers of files. Unit conversions happen here."""

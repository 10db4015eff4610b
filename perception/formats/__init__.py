"""All readers and writers of files. They convert to and from the package's units: metres, radians, seconds and RGB."""

"""Files: paths and text, YAML with line numbers, schemas, units, and the storage of what tilegrad writes."""

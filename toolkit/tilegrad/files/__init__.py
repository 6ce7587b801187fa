"""Reading the files that people write by hand: paths, YAML with line numbers, schemas and quantities."""

from tilegrad.files.document import Document, Where
from tilegrad.files.names import Spellings, fold, squeeze
from tilegrad.files.paths import locate, locate_or_bundled, locate_reference
from tilegrad.files.quantities import (
    Bandwidth,
    parse_bandwidth,
    parse_count,
    parse_duration,
    parse_energy,
    parse_energy_per_byte,
    parse_frequency,
    parse_power,
    parse_size,
)
from tilegrad.files.schema import (
    Count,
    Integer,
    Keyed,
    KeyProblem,
    Listed,
    NonNegative,
    Positive,
    Schema,
    Text,
    Versioned,
    Whole,
    checked,
    choice,
    validate,
    without_templates,
)
from tilegrad.files.writing import write_atomically, write_yaml
from tilegrad.files.yaml_reader import parse_yaml, read_yaml

__all__ = [
    "Bandwidth",
    "Count",
    "Document",
    "Integer",
    "KeyProblem",
    "Keyed",
    "Listed",
    "NonNegative",
    "Positive",
    "Schema",
    "Spellings",
    "Text",
    "Versioned",
    "Where",
    "Whole",
    "checked",
    "choice",
    "fold",
    "locate",
    "locate_or_bundled",
    "locate_reference",
    "parse_bandwidth",
    "parse_count",
    "parse_duration",
    "parse_energy",
    "parse_energy_per_byte",
    "parse_frequency",
    "parse_power",
    "parse_size",
    "parse_yaml",
    "read_yaml",
    "squeeze",
    "validate",
    "without_templates",
    "write_atomically",
    "write_yaml",
]

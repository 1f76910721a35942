"""Labels in a table: CSV or JSON Lines, in the layouts of Kaggle, the Hugging Face Hub, Roboflow and medical sets."""

from .columns import ColumnSpec
from .files import is_table
from .labelled import groups_in_table, is_multilabel, read_labels

"""Names for the kinds of dict that several packages pass around. Their values are of mixed types."""

from typing import Any

Settings = dict[str, Any]  # the values of flags, by their names
Options = dict[str, Any]  # keyword arguments that build a network or a layer
CardFields = dict[str, Any]  # some fields of a model's Card, such as `mean` or `image_size`
Edits = dict[str, Any]  # a network's changes of structure: see layers/edits.py
SavedState = dict[str, Any]  # plain values and tensors, as last.pt or model.pt keeps them
JsonObject = dict[str, Any]  # the content of a JSON file, or a part of it
Figures = dict[str, Any]  # measured values by their names: a row of a table, or some keys of result.json

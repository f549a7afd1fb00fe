"""Run and edit checkpoints without exporting them."""

import json

from safetensors.torch import load_file, save_file

from exporter.models.source import open_source
from tests import tiny

IDS = tiny.token_ids(40)


def logits(model, ids=IDS, base=None):
    return tiny.pytorch_logits(open_source(model, base=base).read(), ids)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def read_tensors(path):
    """Copies, so that the file may be replaced."""
    return {name: tensor.clone() for name, tensor in load_file(path).items()}


def edit_tensors(path, changes):
    """None removes a tensor."""
    tensors = read_tensors(path) | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, path, {"format": "pt"})

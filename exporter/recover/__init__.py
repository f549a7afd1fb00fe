"""Win quality back by distillation from the original."""

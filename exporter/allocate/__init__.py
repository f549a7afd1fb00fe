"""Spend a budget on ranks and number formats."""

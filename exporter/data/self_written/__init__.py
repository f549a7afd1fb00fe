"""Calibration text that the original model writes itself, on subjects that it chooses.

windows      shares the work among the kinds of document, and packs the documents into windows
documents    the kinds: trivia, chats, prose, code, sums and data
subjects     what they are about, listed by the model
languages    which languages the model knows
openings     the few words that each document starts from
repetition   loops and near-duplicates
generation   sampling in a batch whose rows start and end independently
"""

from exporter.data.self_written.windows import write_windows

__all__ = ["write_windows"]

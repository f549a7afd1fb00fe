"""The number formats, ranks and kinds of factors that the planner chooses from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from exporter.allocate.knapsack import Choice, combine
from exporter.models.layout import Form, Side
from exporter.stats.losses import BlockLosses
from quant.formats import FORMATS, STEP_COLUMNS, Format
from quant.formats.matrix import AnyFormat
from runtime_cpu.errors import require
from runtime_cpu.ir.config import Group, Shapes

type Forms = dict[str, Form]
"""Of some layers that read one input."""

_KERNELS_LEFT_OUT = {"trellis": (), "e8p": ("trellis",), "int": ("trellis", "e8p")}


def codebook_formats(codebook: str) -> list[Format]:
    """For each number of bits, the format of least error that `--codebook` allows."""
    allowed = (entry for entry in FORMATS.values() if entry.kernel not in _KERNELS_LEFT_OUT[codebook])
    best = {entry.bits: entry for entry in sorted(allowed, key=lambda entry: -entry.error)}
    return [best[bits] for bits in sorted(best)]


def format_for(bits: float, codebook: str) -> Format:
    formats = {entry.bits: entry for entry in codebook_formats(codebook)}
    known = ", ".join(f"{each:g}" for each in formats)
    require(bits in formats, f"with --ratio and --codebook {codebook}, --bits must be one of {known}, not {bits:g}")
    return formats[bits]


def plain_ranks(rows: int, columns: int) -> range:
    """Those that the kernels take."""
    return range(STEP_COLUMNS, max(min(rows, columns), STEP_COLUMNS) + 1, STEP_COLUMNS)


def _compact_ranks(width: int) -> range:
    return range(STEP_COLUMNS, width, STEP_COLUMNS)


@dataclass(frozen=True)
class Offer:
    """What layers may be, and what that costs."""

    formats: Sequence[AnyFormat]
    whole: bool
    factors: bool
    cost: Callable[[Forms, Shapes], int]

    def menus(self, group: Group, shapes: Shapes, losses: BlockLosses) -> list[list[Choice[Forms]]]:
        """One menu for the group if its layers may share a thin factor, and otherwise one for each layer."""
        own = [self._layer_menu(name, shapes, losses) for name in group.layers]
        if not self.factors or group.name not in losses.spectra:
            return own
        separate = own[0] if len(own) == 1 else [_joined(choices) for choices in combine(own)]
        return [separate + self._shared_menu(group, shapes, losses)]

    def whole_menu(self, names: Sequence[str], shapes: Shapes, losses: BlockLosses) -> list[Choice[Forms]]:
        """For layers that stay whole in one format."""
        menu = []
        for number_format in self.formats:
            if shapes[names[0]][1] % number_format.step_columns == 0:
                forms = dict.fromkeys(names, Form(number_format))
                loss = sum(losses.layers[name](form) for name, form in forms.items())
                menu.append(Choice(self.cost(forms, shapes), loss, forms))
        return menu

    def formats_menu(self, fixed: Forms, shapes: Shapes, losses: BlockLosses) -> list[Choice[Forms]]:
        """For a group whose ranks stay. Its weights have those ranks exactly, so only rounding loses anything."""
        menu = []
        for mix in combine([self.whole_menu([name], shapes, losses) for name in fixed]):
            whole = _joined(mix)
            forms = {name: replace(form, format=whole.value[name].format) for name, form in fixed.items()}
            loss = sum(losses.layers[name](whole.value[name] if form.compact else form) for name, form in forms.items())
            menu.append(Choice(self.cost(forms, shapes), loss, forms))
        return menu

    def _layer_menu(self, name: str, shapes: Shapes, losses: BlockLosses) -> list[Choice[Forms]]:
        rows, columns = shapes[name]
        whole = self.whole_menu([name], shapes, losses)
        if not self.factors:
            return whole
        menu = [*whole] if self.whole else []
        for form in (Form(entry, rank) for entry in self.formats for rank in plain_ranks(rows, columns)):
            menu.append(Choice(self.cost({name: form}, shapes), losses.layers[name](form), {name: form}))
        spectrum = losses.spectra.get(name)
        if spectrum and len(spectrum.energies) == rows:  # it does not hold for rows that a low-rank cache has blended
            menu += self._compact_menu(whole, Side.OUTPUT, name, shapes, losses)
        return menu

    def _shared_menu(self, group: Group, shapes: Shapes, losses: BlockLosses) -> list[Choice[Forms]]:
        """Every rank, with each mix of formats that is the best for its size."""
        mixes = combine([self.whole_menu([name], shapes, losses) for name in group.layers])
        return self._compact_menu([_joined(mix) for mix in mixes], Side.INPUT, group.name, shapes, losses)

    def _compact_menu(
        self, whole: Sequence[Choice[Forms]], side: Side, name: str, shapes: Shapes, losses: BlockLosses
    ) -> list[Choice[Forms]]:
        """Each choice of whole matrices at every rank."""
        spectrum = losses.spectra[name]
        ranks = _compact_ranks(len(spectrum.energies))
        if not ranks:
            return []
        table = spectrum.compact_losses(ranks, [choice.loss for choice in whole])
        menu = []
        for rank, row in zip(ranks, table.tolist(), strict=True):
            for choice, loss in zip(whole, row, strict=True):
                forms = {layer: Form(form.format, rank, compact=side) for layer, form in choice.value.items()}
                menu.append(Choice(self.cost(forms, shapes), loss, forms))
        return menu


def _joined(choices: Sequence[Choice[Forms]]) -> Choice[Forms]:
    forms = {name: form for choice in choices for name, form in choice.value.items()}
    return Choice(sum(choice.cost for choice in choices), sum(choice.loss for choice in choices), forms)

"""The stand-ins that turn transformers' layers into the packed path's, for the length of a pass."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qlora_kit.adapters.applying import dropout_rate, is_projection, projection_of
from qlora_kit.adapters.token_rows import TokenRows
from qlora_kit.engine.anatomy import Anatomy
from qlora_kit.engine.mixers import on_routes
from qlora_kit.engine.shortcuts import Shared, Shortcut
from qlora_kit.engine.standins import StandIn, Swap, attending, configs_of, stand_in, swapped
from qlora_kit.kernels.dora import project_with_magnitudes
from qlora_kit.kernels.linear import Projection, project
from qlora_kit.weights.structure import decoder_layers, decoder_of


class Wiring:
    def __init__(self, model: nn.Module, anatomy: Anatomy):
        self.configs = configs_of(decoder_of(model))
        self._passes: list[Shared] = []  # the one that is running
        modules = dict(model.named_modules())
        functions = self._projections(model, anatomy)
        for name, module in modules.items():
            if dropout_rate(module) and name not in functions:
                raise NotImplementedError(f"the dropout of {name} is one that only PEFT's own layer applies")
        for name, shortcut in anatomy.shortcuts.items():
            if name in modules and not _is_trained_whole(modules[name], shortcut):
                functions[name] = partial(self._take_shortcut, shortcut, modules[name])
        self.routed = [name for name in anatomy.mixers if name not in functions]
        for name in self.routed:
            functions[name] = partial(self._take_shortcut, on_routes, modules[name])
        self.windows = {modules[name]: setting for name, setting in anatomy.windows.items() if name in modules}
        for name in anatomy.rowwise:
            functions[name] = partial(self._rowwise, functions.get(name, modules[name]), name == anatomy.last_mlp)
        self.swaps = [stand_in(model, name, function) for name, function in functions.items()]
        embedding = model.get_input_embeddings()
        if trained := TokenRows.of(embedding):
            self.swaps.append(Swap(embedding, "token_adapter", StandIn(embedding.token_adapter, trained.embed)))

    @contextmanager
    def installed(self, shared: Shared) -> Iterator[None]:
        self._passes.append(shared)
        try:
            attention = attending(self.configs, shared.attend, self.windows) if shared.attend else nullcontext()
            with swapped(self.swaps), attention:
                yield
        finally:
            self._passes.pop()

    def _projections(self, model: nn.Module, anatomy: Anatomy) -> dict[str, Callable[..., Any]]:
        (stack, layers), keys = decoder_layers(model), torch.Generator().manual_seed(0)
        projections: dict[str, Projection] = {}
        for name, module in layers.named_modules(prefix=stack):
            is_part_of_adapter = ".lora_" in name or name.endswith(".base_layer")
            if is_projection(module) and not is_part_of_adapter and not _is_trained_whole(module):
                projections[name] = projection_of(module, keys)
        groups: dict[str, tuple[str, ...]] = {name: (name,) for name in projections}
        for names in anatomy.same_input:
            group = tuple(name for name in names if name in projections)
            groups |= dict.fromkeys(group, group)
        return {name: partial(self._project, name, {n: projections[n] for n in groups[name]}) for name in projections}

    def _project(self, name: str, group: dict[str, Projection], x: Tensor) -> Tensor:
        """The first of a group to be called computes them all."""
        shared = self._passes[-1]
        if name not in shared.projected or shared.projected[name][0] is not x:
            results = _projected(x, list(group.values()), shared)
            shared.projected |= {member: (x, y) for member, y in zip(group, results, strict=True)}
        return shared.projected.pop(name)[1]

    def _take_shortcut(self, shortcut: Shortcut, module: nn.Module, *arguments: Any, **options: Any) -> Any:
        return shortcut(module, self._passes[-1], *arguments, **options)

    def _rowwise(self, mlp: Callable[[Tensor], Tensor], is_last: bool, x: Tensor) -> Tensor:
        shared = self._passes[-1]

        def run(rows: Tensor, row_keys: Tensor | None) -> Tensor:
            of_whole_pack, shared.row_keys = shared.row_keys, row_keys
            try:
                return mlp(rows.unsqueeze(0)).squeeze(0)
            finally:
                shared.row_keys = of_whole_pack

        if is_last and shared.scored:
            scored, places = shared.scored
            row_keys = None if shared.row_keys is None else shared.row_keys[scored]
            results = shared.recomputation.in_slices(run, x.squeeze(0).index_select(0, scored), row_keys)
            return results.index_select(0, places).unsqueeze(0)  # any other row gets a result that nothing reads
        if shared.recomputation.slices > 1:
            return shared.recomputation.in_slices(run, x.squeeze(0), shared.row_keys).unsqueeze(0)
        return mlp(x)


def _projected(x: Tensor, projections: list[Projection], shared: Shared) -> list[Tensor]:
    """On routes, each row of the pack is still multiplied only once."""
    routes = shared.forest.routes if shared.has_routes and shared.forest.routes.holds(x) else None
    x = routes.collect(x) if routes else x
    if shared.row_keys is not None and x.shape[:-1].numel() != len(shared.row_keys):
        raise NotImplementedError("an adapter's dropout needs one row for each token")
    is_dora = any(p.magnitudes is not None for p in projections)
    results = (project_with_magnitudes if is_dora else project)(x, projections, shared.row_keys)
    return [routes.spread(y) for y in results] if routes else results


def _is_trained_whole(module: nn.Module, shortcut: Shortcut | None = None) -> bool:
    """Our kernels give gradients only to adapters, and PEFT wraps a module whose own weights are trained."""
    if shortcut:  # it reads the weights of all but the linear layers itself
        return any(p.requires_grad for name, p in module.named_parameters() if ".lora_" not in f".{name}")
    own = module.parameters(recurse=False)
    return hasattr(module, "modules_to_save") or any(parameter.requires_grad for parameter in own)

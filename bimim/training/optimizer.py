"""Fused optimizers that clip gradients, and skip a non-finite update, without synchronising with the host."""

import re
from collections import defaultdict
from typing import Any

import torch
from timm.models import group_parameters
from torch import Tensor, nn

from bimim.runtime.collectives import get_gradient
from bimim.runtime.compilation import Region
from bimim.training.options import OptimizerOptions

_ITERATION_COUNT, _COEFFICIENTS = 5, (3.4445, -4.7750, 2.0315)
_ADAM_RMS = 0.2  # Muon's updates are scaled to about AdamW's size, so that both can use one learning rate
_HIDDEN_MATRIX_NAME = re.compile(r"(blocks\..*|projection|projector\.\d)\.weight$")


class Muon(torch.optim.Optimizer):
    """Updates all matrices of one shape as one batch. Each group's `lr` is a tensor on the weights' device.

    torch's and timm's Muon always compute in bfloat16, which most CPUs lack, and need the host to skip a step.
    """

    found_inf: Tensor  # as in torch's fused optimizers
    grad_scale: Tensor | None

    def __init__(self, groups: list[dict[str, Any]], momentum: float, dtype: torch.dtype) -> None:
        super().__init__(groups, {"fused": True})
        self.momentum, self.dtype = momentum, dtype
        weights_by_shape = defaultdict(list)
        for group in self.param_groups:
            for weight in group["params"]:
                weights_by_shape[weight.shape].append((weight, group))
        self._batches, self._momenta, self._decays = [*weights_by_shape.values()], [], []
        for shape, batch in weights_by_shape.items():
            self._momenta.append(batch[0][0].new_zeros(len(batch), *shape))
            self._decays.append(batch[0][0].new_tensor([group["weight_decay"] for _, group in batch]))
            for (weight, _), momentum_view in zip(batch, self._momenta[-1], strict=True):
                self.state[weight]["momentum"] = momentum_view

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        weights = [[weight for weight, _ in batch] for batch in self._batches]
        gradients = [torch.stack([*map(get_gradient, batch)]) for batch in weights]
        rates = [torch.stack([group["lr"] for _, group in batch]) for batch in self._batches]
        updates = self.compute_updates([*map(torch.stack, weights)], gradients, rates, self.found_inf, self.grad_scale)
        for batch, update in zip(weights, updates, strict=True):
            torch._foreach_sub_(batch, update.unbind())

    def compute_updates(
        self, weights: list[Tensor], gradients: list[Tensor], rates: list[Tensor], skip: Tensor, divisor: Tensor | None
    ) -> list[Tensor]:
        """Advance the momenta, and return what to subtract from each batch (N, rows, columns) of `weights`."""
        updates, is_applied = [], 1 - skip
        batches = zip(weights, gradients, self._momenta, rates, self._decays, strict=True)
        for weight, gradient, momentum, rate, decay in batches:
            gradient = torch.where(is_applied > 0, gradient if divisor is None else gradient / divisor, 0)
            momentum.lerp_(gradient, (1 - self.momentum) * is_applied)
            direction = _orthogonalize_matrices(gradient.lerp_(momentum, self.momentum).to(self.dtype))  # Nesterov's
            update = direction.float() * (_ADAM_RMS * max(weight.shape[1:]) ** 0.5) + decay[:, None, None] * weight
            updates.append((update * (rate * is_applied)[:, None, None]).contiguous())
        return updates


def _orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Bring the singular values of `matrices` (N, rows, columns) near 1, by a quintic Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalize_matrices(matrices.mT.contiguous()).mT
    linear, cubic, quintic = _COEFFICIENTS
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(_ITERATION_COUNT):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=linear)
    return matrices


class Optimizer:
    """The torch optimizers of `model`, with clipping. Learning rates are tensors, which a captured step reads."""

    def __init__(self, model: nn.Module, options: OptimizerOptions, bfloat16: bool = False) -> None:
        self.max_norm = options.clip
        self.parameters = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        groups = _build_parameter_groups(model, options)
        self._rate_scales = groups[0]["params"][0].new_tensor([group["lr_scale"] for group in groups])
        self._rates = options.lr * self._rate_scales
        for group, rate in zip(groups, self._rates, strict=True):
            group["lr"] = rate
        self.optimizers = _build_optimizers(groups, options, bfloat16)
        self.is_capturable = all(optimizer.defaults.get("fused") for optimizer in self.optimizers)
        self._states = {
            weight: optimizer.state
            for optimizer in self.optimizers
            for group in optimizer.param_groups
            for weight in group["params"]
        }

    def list_regions(self) -> list[Region]:
        """Return the methods to compile. torch's fused optimizers are already one kernel for many tensors."""
        return [(optimizer, "compute_updates") for optimizer in self.optimizers if isinstance(optimizer, Muon)]

    def set_learning_rate(self, rate: float) -> None:
        torch.mul(self._rate_scales, rate, out=self._rates)

    def step(self) -> Tensor:
        """Apply and clear the gradients, and return their norm. If that is not finite, no weight changes."""
        gradients = [weight.grad for weight in self.parameters.values() if weight.grad is not None]
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
        divisor = (norm / self.max_norm).clamp(min=1) if self.max_norm else None
        for optimizer in self.optimizers:
            if optimizer.defaults.get("fused"):  # the kernel reads these attributes, as it does for a GradScaler
                optimizer.found_inf, optimizer.grad_scale = (~norm.isfinite()).float(), divisor
                optimizer.step()
            elif norm.isfinite():  # NAdam has no fused kernel, so it synchronises with the host
                if divisor is not None:
                    torch._foreach_div_(gradients, divisor)
                optimizer.step()
            optimizer.zero_grad()
        return norm

    def state_dict(self) -> dict[str, Tensor]:
        """Return the state by `<parameter name>/<key>`, so that it can be stored without pickle."""
        states = {name: self._states[weight].get(weight, {}) for name, weight in self.parameters.items()}
        return {f"{name}/{key}": value for name, state in states.items() for key, value in state.items()}

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        for path, value in tensors.items():
            name, key = path.split("/")
            weight = self.parameters[name]
            state = self._states[weight][weight]
            state[key] = state[key].copy_(value) if key in state else value.to(weight.device, copy=True)


def _build_optimizers(groups: list[dict[str, Any]], options: OptimizerOptions, bfloat16: bool) -> list[Any]:
    weights = [weight for group in groups for weight in group["params"]]
    if options.name == "nadam":
        return [torch.optim.NAdam(groups, options.lr, options.betas, foreach=True, capturable=weights[0].is_cuda)]
    if options.name == "sgd":
        sgd = torch.optim.SGD(groups, options.lr, options.betas[0], fused=True)
        for weight in weights:  # a skipped first update would leave these uninitialised
            sgd.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        return [sgd]
    adam_class = torch.optim.Adam if options.name == "adam" else torch.optim.AdamW
    muon_groups, adam_groups = ([group for group in groups if group["muon"] == is_muon] for is_muon in (True, False))
    muon = [Muon(muon_groups, options.betas[0], torch.bfloat16 if bfloat16 else torch.float32)] if muon_groups else []
    return [adam_class(adam_groups, options.lr, options.betas, fused=True, capturable=weights[0].is_cuda), *muon]


def get_layer_indices(encoder: Any) -> dict[nn.Parameter, int]:
    """Return the layer of each parameter: 0 for the embedding, then one index for each block."""
    indices_by_name = group_parameters(encoder, encoder.group_matcher(coarse=False), reverse=True)
    return {weight: indices_by_name[name] for name, weight in encoder.named_parameters()}


def _build_parameter_groups(model: Any, options: OptimizerOptions) -> list[dict[str, Any]]:
    layers, undecayed_names = get_layer_indices(model.encoder), tuple(model.encoder.no_weight_decay())
    last_layer, groups = max(layers.values()), defaultdict(list)
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            is_decayed = options.decay_all or not (weight.ndim < 2 or name.endswith(undecayed_names))
            rate = options.gain_lr if name.endswith("band_gain") else None if weight in layers else options.head_lr
            scale = rate / options.lr if rate else options.layer_decay ** (last_layer - layers.get(weight, last_layer))
            is_muon = options.name == "muon" and weight.ndim == 2 and bool(_HIDDEN_MATRIX_NAME.search(name))
            groups[options.weight_decay * is_decayed, scale, is_muon].append(weight)
    return [
        {"params": weights, "weight_decay": decay, "lr_scale": scale, "muon": is_muon}
        for (decay, scale, is_muon), weights in groups.items()
    ]

"""A mock of ComfyUI's model and sampler, since CI has no checkout of ComfyUI."""

import copy
from types import SimpleNamespace

import torch

from tests.inputs import make_qkv

OVERRIDE = "optimized_attention_override"
SIGMAS = torch.tensor([1.0, 0.8, 0.5, 0.2, 0.0])
Q, K, V = make_qkv("cpu", 256)


def attention_pytorch(q, k, v, heads, **_):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v)


class Block(torch.nn.Module):
    """Self-attention, and then a short cross-attention."""

    num_heads = Q.shape[1]

    def forward(self, attention, transformer_options=None):
        flags = {"skip_reshape": True, "skip_output_reshape": True}
        flags["transformer_options"] = options = transformer_options or {}
        override = options.get(OVERRIDE, lambda f, *x, **y: f(*x, **y))
        calls = ((Q, K[:, :, :n], V[:, :, :n], self.num_heads) for n in (256, 20))
        return [override(attention, *x, **flags) for x in calls][0]  # noqa: RUF015


class Network(torch.nn.Module):
    patch_size = 2

    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList([Block(), Block()])


class BaseModel(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.diffusion_model = network
        self.model_sampling = SimpleNamespace(percent_to_sigma=lambda x: 1 - x)

    def memory_required(self, input_shape, cond_shapes=None):
        return 1000


class Model:
    """A `ModelPatcher`. `memory` is what its last sampler was told that it needs."""

    load_device = torch.device("cpu")

    def __init__(self, attention=attention_pytorch, network=Network):
        self.model_options, self.wrappers = {"transformer_options": {}}, {}
        self.attention, self.model = attention, BaseModel(network())

    def clone(self):
        return copy.deepcopy(self)

    def remove_wrappers_with_key(self, kind, key):
        self.wrappers.pop(kind, None)

    def add_wrapper_with_key(self, kind, key, wrapper):
        self.wrappers[kind] = wrapper

    def with_override(self, make):
        clone = self.clone()
        options = clone.model_options["transformer_options"]
        options[OVERRIDE] = make(options.get(OVERRIDE))
        return clone

    def sample(self, sigmas=SIGMAS, adds_noise=True, branches=(0,), context=None, **conds):
        """Returns the results of the last pass's self-attention."""

        def network(x, sigma, concat, context, control, options, **conds):
            given = {} if "ar_state" in options else {"transformer_options": options}
            return [block(self.attention, **given) for block in self.model.diffusion_model.blocks]

        def steps(noise, latent, sampler, sigmas):
            self.memory = self.model.memory_required(noise.shape, cond_shapes={})
            options = self.model_options["transformer_options"] | {"sample_sigmas": sigmas}
            for sigma in sigmas[:-1]:
                for branch in branches:
                    args = None, sigma, None, context, None, options | {"cond_or_uncond": [branch]}
                    outs = self.wrappers["apply_model"](network, *args, **conds)
            return outs

        network.class_obj, steps.class_obj = self.model, SimpleNamespace(model_patcher=self)
        noise = torch.full((1, 4, 32, 32), adds_noise)
        return self.wrappers["outer_sample"](steps, noise, None, None, sigmas)

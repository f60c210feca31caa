"""The keys and tensors of the architectures that the benchmarks use, as llama.cpp's converter writes them."""

from dataclasses import dataclass

from gguf_file import File

TAPS = 4


@dataclass(frozen=True, kw_only=True)
class Shape:
    architecture: str
    layers: int
    width: int
    vocab: int
    ffn: int = 0
    heads: int = 0
    kv_heads: int = 0
    tied: bool = True
    final_norm: str = "output_norm"

    def write(self, f: File) -> None:
        """Adds the blocks, and the keys that only its architecture has."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Qwen(Shape):
    architecture: str = "qwen35"
    vocab: int = 248320
    value_heads: int
    experts: int = 0  # `ffn` is then that of one expert
    drafts: bool = False  # whether the last of `layers` is a draft block

    def write(self, f: File) -> None:
        keys, values, head = 16 * 128, self.value_heads * 128, 256
        f.out.add_head_count_kv(self.kv_heads)
        f.out.add_key_length(head)
        f.out.add_value_length(head)
        f.out.add_rope_dimension_count(64)
        f.out.add_rope_dimension_sections([11, 11, 10, 0])
        f.out.add_rope_freq_base(1e7)
        f.out.add_full_attention_interval(4)
        f.out.add_ssm_conv_kernel(TAPS)
        f.out.add_ssm_state_size(128)
        f.out.add_ssm_group_count(16)
        f.out.add_ssm_time_step_rank(self.value_heads)
        f.out.add_ssm_inner_size(values)
        if self.experts:
            f.out.add_expert_count(self.experts)
            f.out.add_expert_used_count(8)
            f.out.add_expert_feed_forward_length(self.ffn)
            f.out.add_expert_shared_feed_forward_length(self.ffn)
        for layer in range(self.layers):
            at = f"blk.{layer}."
            f.norm(at + "attn_norm", self.width)
            f.norm(at + "post_attention_norm", self.width)
            is_draft_block = self.drafts and layer == self.layers - 1
            if is_draft_block:
                f.out.add_nextn_predict_layers(1)
                f.matrix(at + "nextn.eh_proj", self.width, 2 * self.width)
                for name in ("enorm", "hnorm", "shared_head_norm"):
                    f.norm(f"{at}nextn.{name}", self.width)
            if layer % 4 == 3 or is_draft_block:
                f.matrix(at + "attn_q", 2 * self.heads * head, self.width)
                f.matrix(at + "attn_k", self.kv_heads * head, self.width)
                f.matrix(at + "attn_v", self.kv_heads * head, self.width)
                f.matrix(at + "attn_output", self.width, self.heads * head)
                f.norm(at + "attn_q_norm", head)
                f.norm(at + "attn_k_norm", head)
            else:
                f.matrix(at + "attn_qkv", 2 * keys + values, self.width)
                f.matrix(at + "attn_gate", values, self.width)
                f.matrix(at + "ssm_beta", self.value_heads, self.width)
                f.matrix(at + "ssm_alpha", self.value_heads, self.width)
                f.matrix(at + "ssm_out", self.width, values)
                f.floats(at + "ssm_conv1d.weight", -0.8, 0.8, 2 * keys + values, TAPS)
                f.floats(at + "ssm_dt.bias", -4, -1, self.value_heads)
                f.floats(at + "ssm_a", -2, -0.05, self.value_heads)
                f.norm(at + "ssm_norm", 128)
            if self.experts:
                f.floats(at + "ffn_gate_inp.weight", -0.04, 0.04, self.experts, self.width)
                f.floats(at + "ffn_gate_inp_shexp.weight", -0.04, 0.04, self.width)
                f.mlp(at, "_exps", self.width, self.ffn, self.experts)
            f.mlp(at, "_shexp" if self.experts else "", self.width, self.ffn)


@dataclass(frozen=True, kw_only=True)
class Mamba2Hybrid(Shape):
    mamba_heads: int
    mamba_head_dim: int
    state: int

    def write_mamba_keys(self, f: File) -> None:
        f.out.add_ssm_conv_kernel(TAPS)
        f.out.add_ssm_state_size(self.state)
        f.out.add_ssm_group_count(1)
        f.out.add_ssm_time_step_rank(self.mamba_heads)
        f.out.add_ssm_inner_size(self.mamba_heads * self.mamba_head_dim)

    def write_mamba(self, f: File, at: str) -> None:
        inner = self.mamba_heads * self.mamba_head_dim
        channels = inner + 2 * self.state
        f.matrix(at + "ssm_in", inner + channels + self.mamba_heads, self.width)
        f.matrix(at + "ssm_out", self.width, inner)
        f.floats(at + "ssm_conv1d.weight", -0.8, 0.8, channels, TAPS)
        f.floats(at + "ssm_conv1d.bias", -0.1, 0.1, channels)
        f.floats(at + "ssm_dt.bias", -4, -1, self.mamba_heads)
        f.floats(at + "ssm_a", -2, -0.05, self.mamba_heads, 1)
        f.floats(at + "ssm_d", 0.5, 1.5, self.mamba_heads, 1)
        f.norm(at + "ssm_norm", 1, inner)


@dataclass(frozen=True, kw_only=True)
class Granite(Mamba2Hybrid):
    architecture: str = "granitehybrid"
    softmax_layers: tuple[int, ...]

    def write(self, f: File) -> None:
        head = self.width // self.heads
        f.out.add_head_count_kv([self.kv_heads * (layer in self.softmax_layers) for layer in range(self.layers)])
        f.out.add_rope_dimension_count(head)
        f.out.add_rope_scaling_finetuned(False)
        f.out.add_attention_scale(1 / head)
        f.out.add_embedding_scale(12.0)
        f.out.add_residual_scale(0.25)
        f.out.add_logit_scale(3.0)
        self.write_mamba_keys(f)
        for layer in range(self.layers):
            at = f"blk.{layer}."
            f.norm(at + "attn_norm", self.width)
            f.norm(at + "ffn_norm", self.width)
            if layer in self.softmax_layers:
                f.attention(at, self.width, self.width, self.kv_heads * head)
            else:
                self.write_mamba(f, at)
            f.mlp(at, "", self.width, self.ffn)


@dataclass(frozen=True, kw_only=True)
class FalconH1(Mamba2Hybrid):
    architecture: str = "falcon-h1"
    tied: bool = False

    def write(self, f: File) -> None:
        head = 128
        f.out.add_head_count_kv(self.kv_heads)
        f.out.add_key_length(head)
        f.out.add_value_length(head)
        f.out.add_rope_freq_base(1e11)
        self.write_mamba_keys(f)
        for layer in range(self.layers):
            at = f"blk.{layer}."
            f.norm(at + "attn_norm", self.width)
            f.floats(at + "ffn_norm", 0.8, 1.2, self.width)
            f.attention(at, self.width, self.heads * head, self.kv_heads * head)
            self.write_mamba(f, at)
            f.mlp(at, "", self.width, self.ffn)


@dataclass(frozen=True, kw_only=True)
class Lfm2(Shape):
    architecture: str = "lfm2"
    final_norm: str = "token_embd_norm"
    softmax_layers: tuple[int, ...]

    def write(self, f: File) -> None:
        head, taps = self.width // self.heads, 3
        f.out.add_head_count_kv([self.kv_heads * (layer in self.softmax_layers) for layer in range(self.layers)])
        f.out.add_rope_freq_base(1e6)
        f.out.add_shortconv_l_cache(taps)
        for layer in range(self.layers):
            at = f"blk.{layer}."
            f.norm(at + "attn_norm", self.width)
            f.norm(at + "ffn_norm", self.width)
            if layer in self.softmax_layers:
                f.attention(at, self.width, self.width, self.kv_heads * head)
                f.norm(at + "attn_q_norm", head)
                f.norm(at + "attn_k_norm", head)
            else:
                f.matrix(at + "shortconv.in_proj", 3 * self.width, self.width)
                f.matrix(at + "shortconv.out_proj", self.width, self.width)
                f.floats(at + "shortconv.conv.weight", -0.5, 0.5, self.width, taps)
            f.mlp(at, "", self.width, self.ffn)


@dataclass(frozen=True, kw_only=True)
class Mamba(Shape):
    architecture: str = "mamba"

    def write(self, f: File) -> None:
        inner, state, rank = 2 * self.width, 16, self.width // 16
        f.out.add_ssm_conv_kernel(TAPS)
        f.out.add_ssm_inner_size(inner)
        f.out.add_ssm_state_size(state)
        f.out.add_ssm_time_step_rank(rank)
        for layer in range(self.layers):
            at = f"blk.{layer}."
            f.norm(at + "attn_norm", self.width)
            f.matrix(at + "ssm_in", 2 * inner, self.width)
            f.matrix(at + "ssm_x", rank + 2 * state, inner)
            f.matrix(at + "ssm_dt", inner, rank)
            f.matrix(at + "ssm_out", self.width, inner)
            f.floats(at + "ssm_conv1d.weight", -0.8, 0.8, inner, TAPS)
            f.floats(at + "ssm_conv1d.bias", -0.1, 0.1, inner)
            f.floats(at + "ssm_dt.bias", -4, -1, inner)
            f.floats(at + "ssm_a", -16, -0.5, inner, state)
            f.floats(at + "ssm_d", 0.5, 1.5, inner)


@dataclass(frozen=True, kw_only=True)
class Rwkv7(Shape):
    architecture: str = "rwkv7"
    tied: bool = False
    #: Of the low-rank projections of w, a, v and g.
    ranks: tuple[int, int, int, int]

    def write(self, f: File) -> None:
        width, ranks = self.width, dict(zip("wavg", self.ranks, strict=True))
        f.out.add_layer_norm_eps(1e-6)
        f.out.add_wkv_head_size(64)
        f.out.add_decay_lora_rank(ranks["w"])
        f.out.add_iclr_lora_rank(ranks["a"])
        f.out.add_value_residual_mix_lora_rank(ranks["v"])
        f.out.add_gate_lora_rank(ranks["g"])
        norms = ["token_embd_norm"]
        for layer in range(self.layers):
            at = f"blk.{layer}."
            norms += [at + "attn_norm", at + "attn_norm_2", at + "time_mix_ln"]
            # The first layer's v is never used, and has the shapes of a. The quantiser leaves all these as floats.
            for letter, rank in (ranks if layer else ranks | {"v": ranks["a"]}).items():
                f.floats(f"{at}time_mix_{letter}1.weight", -(width**-0.5), width**-0.5, rank, width)
                f.floats(f"{at}time_mix_{letter}2.weight", -(rank**-0.5), rank**-0.5, width, rank)
            for name in ("w0", "a0", "v0", "k_k", "k_a", "r_k"):
                f.floats(f"{at}time_mix_{name}.weight", -1, 1, width)
            for name in ("receptance", "key", "value", "output"):
                f.matrix(f"{at}time_mix_{name}", width, width)
            f.floats(at + "time_mix_lerp_fused.weight", 0, 1, 6, 1, 1, width)
            f.floats(at + "channel_mix_lerp_k.weight", 0, 1, width)
            f.matrix(at + "channel_mix_key", self.ffn, width)
            f.matrix(at + "channel_mix_value", width, self.ffn)
        for name in norms:
            f.norm(name, width)
        for name in [*norms, self.final_norm]:
            f.floats(name + ".bias", -0.1, 0.1, width)


@dataclass(frozen=True, kw_only=True)
class KimiLinear(Shape):
    """Its first layer is dense, and every fourth has latent attention."""

    architecture: str = "kimi-linear"
    tied: bool = False
    experts: int
    expert_ffn: int

    def write(self, f: File) -> None:
        head, latent, shared_key = 128, 512, 64
        inner = self.heads * head
        f.out.add_head_count_kv([int(layer % 4 == 3) for layer in range(self.layers)])
        f.out.add_key_length(latent + shared_key)
        f.out.add_value_length(latent)
        f.out.add_key_length_mla(head + shared_key)
        f.out.add_value_length_mla(head)
        f.out.add_kv_lora_rank(latent)
        f.out.add_rope_dimension_count(shared_key)
        f.out.add_ssm_conv_kernel(TAPS)
        f.out.add_uint32("kimi-linear.kda.head_dim", head)
        f.out.add_uint32("kimi-linear.expert_gating_func", 2)
        f.out.add_leading_dense_block_count(1)
        f.out.add_expert_count(self.experts)
        f.out.add_expert_used_count(8)
        f.out.add_expert_shared_count(1)
        f.out.add_expert_feed_forward_length(self.expert_ffn)
        f.out.add_expert_weights_scale(2.446)
        for layer in range(self.layers):
            at = f"blk.{layer}."
            f.norm(at + "attn_norm", self.width)
            f.norm(at + "ffn_norm", self.width)
            if layer % 4 == 3:
                f.matrix(at + "attn_q", self.heads * (head + shared_key), self.width)
                f.matrix(at + "attn_kv_a_mqa", latent + shared_key, self.width)
                f.norm(at + "attn_kv_a_norm", latent)
                f.matrix(at + "attn_k_b", self.heads, latent, head)
                f.matrix(at + "attn_v_b", self.heads, head, latent)
                f.matrix(at + "attn_output", self.width, inner)
            else:
                f.attention(at, self.width, inner, inner)
                for letter in "qkv":
                    f.floats(f"{at}ssm_conv1d_{letter}.weight", -0.8, 0.8, inner, 1, TAPS)
                for letter in "fg":
                    f.matrix(f"{at}ssm_{letter}_a", head, self.width)
                    f.matrix(f"{at}ssm_{letter}_b", inner, head)
                f.matrix(at + "ssm_beta", self.heads, self.width)
                f.floats(at + "ssm_dt.bias", -4, -1, inner)
                f.floats(at + "ssm_a", -2, -0.05, self.heads, 1)
                f.norm(at + "ssm_norm", head)
            if layer == 0:
                f.mlp(at, "", self.width, self.ffn)
            else:
                f.floats(at + "ffn_gate_inp.weight", -0.04, 0.04, self.experts, self.width)
                f.floats(at + "exp_probs_b.bias", -0.01, 0.01, self.experts)
                f.mlp(at, "_exps", self.width, self.expert_ffn, self.experts)
                f.mlp(at, "_shexp", self.width, self.expert_ffn)

"""Real diffusers pipelines with tiny random components."""

import diffusers
import torch

SD_BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}


def autoencoder(channels):
    return diffusers.AutoencoderKL(
        block_out_channels=[4], latent_channels=channels, norm_num_groups=2, sample_size=8, shift_factor=0.1
    ).eval()


def quiet(pipe):
    pipe.set_progress_bar_config(disable=True)
    return pipe


def stable_diffusion(kind=diffusers.StableDiffusionPipeline, prediction="v_prediction"):
    torch.manual_seed(0)
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=[8],
        layers_per_block=1,
        norm_num_groups=2,
        down_block_types=["DownBlock2D"],
        up_block_types=["UpBlock2D"],
        cross_attention_dim=6,
        attention_head_dim=2,
    ).eval()
    # A trained network changes slowly with the timestep, and a random one does not.
    unet.time_embedding.linear_1.weight.data *= 0.01
    scheduler = diffusers.DDIMScheduler(**SD_BETAS, prediction_type=prediction, clip_sample=False, steps_offset=1)
    absent = dict.fromkeys(["text_encoder", "tokenizer", "safety_checker", "feature_extractor"])
    pipe = kind(vae=autoencoder(4), unet=unet, scheduler=scheduler, requires_safety_checker=False, **absent)
    prompts = {"prompt_embeds": torch.randn(2, 3, 6), "negative_prompt_embeds": torch.zeros(2, 3, 6)}
    return quiet(pipe), prompts | {"guidance_scale": 3.0}


def flux():
    torch.manual_seed(0)
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=8,
        num_attention_heads=1,
        joint_attention_dim=6,
        pooled_projection_dim=6,
        axes_dims_rope=[2, 2, 4],
    ).eval()
    transformer.time_text_embed.timestep_embedder.linear_1.weight.data *= 0.01
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    absent = dict.fromkeys(["text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"])
    pipe = diffusers.FluxPipeline(scheduler=scheduler, vae=autoencoder(1), transformer=transformer, **absent)
    prompts = {"prompt_embeds": torch.randn(2, 3, 6), "pooled_prompt_embeds": torch.randn(2, 6)}
    return quiet(pipe), prompts | {"height": 8, "width": 8}


def stable_diffusion_3(kind=diffusers.StableDiffusion3Pipeline):
    torch.manual_seed(0)
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=8,
        in_channels=4,
        out_channels=4,
        num_layers=1,
        attention_head_dim=8,
        num_attention_heads=1,
        joint_attention_dim=6,
        caption_projection_dim=8,
        pooled_projection_dim=6,
    ).eval()
    transformer.time_text_embed.timestep_embedder.linear_1.weight.data *= 0.01
    absent = {f"{name}{number}": None for name in ("text_encoder", "tokenizer") for number in ("", "_2", "_3")}
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    pipe = kind(scheduler=scheduler, vae=autoencoder(4), transformer=transformer, **absent)
    prompts = {"prompt_embeds": torch.randn(2, 3, 6), "pooled_prompt_embeds": torch.randn(2, 6)}
    return quiet(pipe), prompts | {f"negative_{name}": 0 * value for name, value in prompts.items()}

"""The built-in implementations. Only workers import them."""

_FUNCTIONS = {
    "naive": "plain:naive",
    "chunked": "plain:chunked",
    "online": "plain:online",
    "sdpa": "sdpa:sdpa",
    "fa2": "fa2:fa2",
    "sdpa-efficient": "sdpa:efficient",
    "cudnn": "sdpa:cudnn",
    "flex": "flex:flex",
    "fa4": "fa4:fa4",
    "fa3": "flash_packages:fa3",
    "flash-attn": "flash_packages:flash_attn",
    "flashinfer": "flash_infer:flashinfer",
    "xformers": "fmha:xformers",
    "sageattention": "sage:sageattention",
    "triton": "triton_example:attention",
    "tensorized": "in_house:tensorized",
    "tensorized-off": "in_house:tensorized_off",
    "tensorized-fp8": "in_house:tensorized_fp8",
    "tensorized-portable": "in_house:tensorized_portable",
}

TABLE = {name: f"{__name__}.{function}" for name, function in _FUNCTIONS.items()}

"""Stand-ins for backends that need a GPU: their parameters and conventions, over our own plain attention.

They follow flash-attn 2.8.3, xformers 0.0.34 and SageAttention 1.0.6.
"""

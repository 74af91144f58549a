description: SmolLM2-135M, small enough to compress and time in minutes.
hub_id: HuggingFaceTB/SmolLM2-135M
variants: [fp32, w8a8, w8a8-sparse70]

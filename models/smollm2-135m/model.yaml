description: SmolLM2-135M, small enough to compress and time in minutes.
hub_id: HuggingFaceTB/SmolLM2-135M

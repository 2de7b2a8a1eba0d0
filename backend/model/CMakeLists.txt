nibble_library(nibble_model
  SOURCES config.cc decoder.cc drafters/assistant.cc drafters/dflash.cc drafters/drafter_spec.cc
          drafters/eagle3.cc drafters/mtp.cc drafters/muse_assistant.cc drafters/readers.cc
          features.cc gemma3.cc gemma4.cc
          gpt_oss.cc granite_moe.cc joined_matrices.cc llama.cc ministral3.cc mistral.cc mixtral.cc
          mixture.cc model_spec.cc muse_glimmer.cc qwen2.cc qwen3.cc qwen3_5.cc qwen3_moe.cc
          qwen3_next.cc rope_config.cc
          towers/gemma4.cc towers/qwen3_5.cc towers/readers.cc towers/tower_spec.cc
  DEPS nibble_json nibble_kernels_spec nibble_seam)

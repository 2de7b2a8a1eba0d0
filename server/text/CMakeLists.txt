nibble_library(nibble_text
  SOURCES added_tokens.cc bpe.cc declared_tokens.cc decoder.cc detokenizer.cc marked_text.cc nfc.cc
          normalizer.cc pattern.cc pipeline.cc post_processor.cc pre_tokenizer.cc spelling.cc
          steps.cc stop_strings.cc token_bound.cc tokenizer.cc utf8.cc
  DEPS nibble_checkpoint nibble_json absl::flat_hash_map absl::flat_hash_set absl::function_ref
       nlohmann_json::nlohmann_json PkgConfig::ONIGURUMA PkgConfig::UTF8PROC spdlog::spdlog)

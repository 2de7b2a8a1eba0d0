nibble_library(nibble_grammar
  SOURCES compile/compiler.cc match/program.cc
          match/container_frames.cc match/matcher.cc match/members.cc
          match/number_frame.cc match/stepper.cc match/text_frames.cc match/text_mask.cc
          match/token_trie.cc match/vocabulary.cc match/xml_frame.cc schema/compile_schema.cc
          schema/counting.cc schema/decimal.cc schema/formats.cc schema/graph.cc
          schema/intersection.cc schema/json.cc schema/normalizer.cc schema/number_set.cc
          schema/reader.cc schema/references.cc schema/satisfiability.cc schema/scalar_rules.cc
          schema/subtraction.cc schema/type_keywords.cc text/char_set.cc text/dfa.cc text/regex.cc
          text/regex_parser.cc text/spelling.cc text/text_set.cc
  DEPS nibble_base nibble_kernels_spec nibble_text absl::flat_hash_map absl::flat_hash_set
       Boost::headers nlohmann_json::nlohmann_json OpenSSL::Crypto PkgConfig::UTF8PROC)

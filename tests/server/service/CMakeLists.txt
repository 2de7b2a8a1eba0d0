nibble_test(service_test
  SOURCES answers_test.cc budgets_test.cc chat_test.cc choices_test.cc drafts_test.cc
          flags_test.cc harness.cc http_client.cc http_streams_test.cc
          http_test.cc life_cycle_test.cc openai_calls_test.cc openai_harness.cc
          openai_request_test.cc openai_test.cc overload_test.cc refusals_test.cc
  DEPS nibble_server nibble_fake_backend)

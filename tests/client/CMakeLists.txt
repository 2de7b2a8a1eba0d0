nibble_test(client_test
  SOURCES client_test.cc command_test.cc scripted_server.cc
  DEPS nibble_command)

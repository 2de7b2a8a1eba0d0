nibble_program(faulty_server SOURCES faulty_server.cc DEPS nibble_run)
add_dependencies(tests faulty_server)

#include <iostream>

#include "client/client.h"

int main(int, char** argv) {
  nibble::v1::GenerateRequest request;
  request.set_prompt("Hello");
  request.set_max_tokens(3);
  request.set_ignore_eos(true);
  const auto answer = nibble::Client(argv[1]).Generate(request);
  std::cout << (answer.ok() ? answer->token_ids_size() : 0) << ' ' << answer.status();
}

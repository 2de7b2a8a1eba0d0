#include "server/load_model.h"
#include "server/run.h"

int main(int argc, char** argv) { return nibble::RunServer(argc, argv, nibble::LoadModel); }

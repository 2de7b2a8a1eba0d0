#include "server/app/load_model.h"
#include "server/app/run.h"

int main(int argc, char** argv) { return nibble::RunServer(argc, argv, nibble::LoadModel); }

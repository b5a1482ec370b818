#include "cli/program.h"

int main(int argc, char** argv) { return caravan::RunProgram(argc, argv); }

// The syntax of PTX. What an instruction means is in instructions/.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "emulator/numbers.h"

namespace gpusim {

struct Statement {
  std::string text;
  std::string guard;                   // "%p1", "!%p1" or empty
  std::string name;                    // "ld"
  std::vector<std::string> modifiers;  // "global", "v4", "b32"
  // The items of each operand: one for `a`, and two for `{a, b}`, `a|b` or `[a + 8]`.
  // A register or a label that is declared inside braces has its scope added: "p#7".
  std::vector<std::vector<std::string>> operands;
  int basic_block;
};

struct Variable {
  std::string name;
  size_t offset, bytes;
};

// The variables of one state space, one after another.
struct Layout {
  std::vector<Variable> variables;
  size_t bytes = 0;
};

// A module with one kernel, as Triton writes it.
struct Ptx {
  std::string name;
  int threads = 0;
  Layout parameters, locals, globals;
  std::vector<uint8_t> initial_globals;
  std::vector<Statement> statements;
  std::map<std::string, int> labels;  // the index of the statement after each
  std::map<std::string, std::vector<std::string>> branch_tables;
};

Ptx parse_ptx(const std::string& source);

}  // namespace gpusim

// Asks other ranks a question, which a thread of theirs answers whatever their programs are doing.
#pragma once

#include <functional>
#include <map>
#include <string>

namespace pytorch_mpi::inquiry {

// By world rank.
using Texts = std::map<int, std::string>;

// Starts that thread. It ends unless `may_poll`, which it asks ahead of each look for questions.
void serve(std::function<std::string(const std::string& question)> answer,
           std::function<bool()> may_poll);

// Questions must be short. A rank that is stopped or cut off is missing from the answers, and holds
// this up for a second.
Texts ask(const Texts& questions);

}  // namespace pytorch_mpi::inquiry

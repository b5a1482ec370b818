#pragma once

#include <string>

#include "CLI/CLI.hpp"
#include "server/access/client_credentials.h"

namespace caravan {

// Adds the API key and TLS flags. Their files are read into `credentials` during parsing.
void AddCredentialFlags(CLI::App& app, ClientCredentials& credentials);

// Adds --openai-api-key-file. It is separate from --api-key-file, so that comparing Caravan with
// another server does not send Caravan's key to that server.
void AddOpenAiApiKeyFlag(CLI::App& app, std::string& api_key);

// Adds --address and the credential flags. `AddressValue` is std::string, or a vector of strings
// for a command that accepts several servers.
template <typename AddressValue>
void AddConnectionFlags(CLI::App& app, AddressValue& address, ClientCredentials& credentials,
                        const std::string& help = "The server's address, as HOST:PORT",
                        const char* default_address = "127.0.0.1:50051") {
  address = AddressValue{default_address};
  // Without allow_extra_args(false), CLI11 parses the brackets of an IPv6 address as a list.
  app.add_option("--address", address, help)->allow_extra_args(false)->default_str(default_address);
  AddCredentialFlags(app, credentials);
}

// AddConnectionFlags for a command that connects to the control port.
void AddControlConnectionFlags(CLI::App& app, std::string& address, ClientCredentials& credentials);

}  // namespace caravan

// A policy only resolves its listen address. It opens no socket.

#include "server/access/browser_policy.h"

#include "tests/support/testing.h"

namespace caravan {
namespace {

TEST(BrowserPolicyTest, KeylessLoopbackPortAcceptsOnlyHostsThatDnsCannotRebind) {
  const BrowserPolicy policy({}, "127.0.0.1:0");
  for (const char* host : {"", "localhost", "LocalHost:80", "127.0.0.1:80", "[::1]", "[::1]:80"}) {
    EXPECT_OK(policy.CheckRequest({.host = host})) << host;
  }
  for (const char* host : {"a.test", "localhost.a.test:80", "127.0.0.1.a.test", "localhost:x"}) {
    EXPECT_ERROR(policy.CheckRequest({.host = host}), kPermissionDenied, host);
  }
}

TEST(BrowserPolicyTest, OtherInterfaceChecksTheHostOnlyIfHostsAreListed) {
  EXPECT_OK(BrowserPolicy({}, "0.0.0.0:0").CheckRequest({.host = "a.test"}));
  const BrowserPolicy policy({.options = {.http_allowed_hosts = {"a.test"}}}, "0.0.0.0:0");
  EXPECT_OK(policy.CheckRequest({.host = "a.test:80"}));
  EXPECT_ERROR(policy.CheckRequest({.host = "b.test"}), kPermissionDenied, "b.test");
}

TEST(BrowserPolicyTest, OriginIsCheckedUnlessThePortHasKeys) {
  SecurityConfig security = {.options = {.http_allowed_origins = {"http://a.test"}}};
  security.client.client_ca_pem = "A browser sends its certificate automatically.";
  const BrowserPolicy policy(security, "0.0.0.0:0");
  EXPECT_OK(policy.CheckRequest({.origin = "http://a.test", .sec_fetch_site = "cross-site"}));
  EXPECT_OK(policy.CheckRequest({.sec_fetch_site = "none"}));
  EXPECT_ERROR(policy.CheckRequest({.sec_fetch_site = "same-site"}), kPermissionDenied,
               "same-site");
  for (const char* origin : {"null", "http://a.test:81", "https://a.test", "http://localhost"}) {
    EXPECT_ERROR(policy.CheckRequest({.origin = origin}), kPermissionDenied, origin);
  }

  security.client.api_keys = ApiKeyTable("client", std::vector<ApiKeyEntry>{{.key = "key"}});
  EXPECT_OK(BrowserPolicy(security, "127.0.0.1:0").CheckRequest({.origin = "null", .host = "b"}));
}

TEST(BrowserPolicyTest, InvalidOptionsAreRejectedByValue) {
  const ListenAddresses listen = {.http = "127.0.0.1:0"};
  for (const char* origin : {"*", "null", "a.test", "http://a.test/", "http://*.a.test"}) {
    EXPECT_ERROR(LoadSecurityConfig({.http_allowed_origins = {origin}}, listen), kInvalidArgument,
                 origin);
  }
  EXPECT_ERROR(LoadSecurityConfig({.http_allowed_hosts = {"a:80"}}, listen), kInvalidArgument,
               "a:80");
  EXPECT_ERROR(LoadSecurityConfig({.http_allowed_hosts = {"a"}}, {}), kInvalidArgument,
               "require `listen.http`");
}

TEST(BrowserPolicyTest, KeylessHttpPortOnAnotherInterfaceRequiresATrustedNetwork) {
  EXPECT_ERROR(LoadSecurityConfig({}, {.http = "0.0.0.0:0"}), kInvalidArgument,
               "`listen.http`: 0.0.0.0:0 is not a loopback address");
  EXPECT_OK(LoadSecurityConfig({.trusted_network = true}, {.http = "0.0.0.0:0"}));
}

}  // namespace
}  // namespace caravan

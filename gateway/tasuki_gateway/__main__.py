from tasuki.child import run_child
from tasuki.settings import GatewaySettings
from tasuki_gateway.process import run_gateway

main = run_gateway

if __name__ == "__main__":
    run_child(main, GatewaySettings)

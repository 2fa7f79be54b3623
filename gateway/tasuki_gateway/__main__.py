from tasuki.child import run_child
from tasuki.settings import GatewaySettings
from tasuki_gateway.process import run_gateway

run_child(GatewaySettings, run_gateway)

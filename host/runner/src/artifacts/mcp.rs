//! The tool as an MCP server, on the official SDK. It keeps no session, so each message stands
//! alone.

use std::sync::{Arc, Mutex};

use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ClientJsonRpcMessage, ContentBlock,
    Implementation, JsonObject, JsonRpcMessage, ListToolsResult, PaginatedRequestParams,
    ServerCapabilities, ServerConfig, Tool,
};
use rmcp::service::{RequestContext, serve_directly};
use rmcp::transport::OneshotTransport;
use rmcp::{ErrorData, RoleServer, ServerHandler};
use run_agent_base::lock;
use serde_json::{Value, json};

use super::Mounted;

struct Handler {
    tool: Arc<Mutex<Mounted>>,
    current_dir: String,
}

fn internal(error: impl ToString) -> ErrorData {
    ErrorData::internal_error(error.to_string(), None)
}

impl ServerHandler for Handler {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("run-agent", env!("CARGO_PKG_VERSION")))
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        let definition = lock(&self.tool).definition().map_err(internal)?;
        let schema: JsonObject =
            serde_json::from_str(&definition.input_schema).map_err(internal)?;
        Ok(ListToolsResult::with_all_items(vec![Tool::new(
            definition.name,
            definition.description,
            schema,
        )]))
    }

    async fn call_tool(
        &self,
        call: CallToolRequestParams,
        _: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let name = lock(&self.tool).definition().map_err(internal)?.name;
        if call.name != name {
            return Err(ErrorData::invalid_params(
                format!("the only tool is `{name}`"),
                None,
            ));
        }
        let (tool, current_dir) = (self.tool.clone(), self.current_dir.clone());
        let arguments = Value::Object(call.arguments.unwrap_or_default()).to_string();
        let reply = tokio::task::spawn_blocking(move || lock(&tool).call(&arguments, &current_dir))
            .await
            .map_err(internal)?
            .map_err(internal)?;
        let content = vec![ContentBlock::text(reply.text)];
        Ok(if reply.is_error {
            CallToolResult::error(content)
        } else {
            CallToolResult::success(content)
        }
        .into())
    }
}

/// One line of JSON-RPC for another. A notification gets an empty one.
pub fn answer(tool: &Arc<Mutex<Mounted>>, current_dir: &str, line: &str) -> String {
    let refusal = |code: i32, message: &str| {
        let id = serde_json::from_str::<Value>(line).unwrap_or_default()["id"].take();
        json!({ "jsonrpc": "2.0", "id": id, "error": { "code": code, "message": message } })
            .to_string()
    };
    let request = match serde_json::from_str::<ClientJsonRpcMessage>(line) {
        Ok(request @ JsonRpcMessage::Request(_)) => request,
        Err(_) if !line.trim().is_empty() => {
            return refusal(-32700, "that is not a JSON-RPC message of at most 32 MiB");
        }
        _ => return String::new(),
    };
    let handler = Handler {
        tool: tool.clone(),
        current_dir: current_dir.into(),
    };
    let response = run_agent_gate::block_on(async {
        let (transport, mut responses) = OneshotTransport::<RoleServer>::new(request);
        let _serving = serve_directly(handler, transport, None);
        responses.recv().await
    });
    response
        .and_then(|response| serde_json::to_string(&response).ok())
        .unwrap_or_else(|| refusal(-32603, "the server gave no answer"))
}

// OpenCode has plugins in place of hooks. This one runs the commands above, with events like Claude Code's.
import { spawn } from "node:child_process";

function run({ command, timeout }, event) {
  return new Promise((resolve) => {
    const child = spawn("/bin/sh", ["-c", command], {
      cwd: "/", // the project's directory may be gone, or in a mount that does not answer
      env: { ...process.env, OPENCODE_PROJECT_DIR: event.cwd },
      stdio: ["pipe", "pipe", "ignore"],
      timeout: timeout * 1000,
    });
    let printed = "";
    child.stdout.setEncoding("utf8").on("data", (text) => (printed += text));
    child.on("error", () => resolve({}));
    child.on("close", () => {
      try {
        resolve(JSON.parse(printed).hookSpecificOutput ?? {});
      } catch {
        resolve({});
      }
    });
    child.stdin.on("error", () => {}).end(JSON.stringify(event));
  });
}

export const Pgfs = async ({ directory }) => {
  const parents = new Map(); // of the sessions of subagents
  const open = new Map(); // the calls that have begun
  let reported = Promise.resolve(); // OpenCode does not wait for its `event` hook, so later events do

  const topOf = (session) => (parents.has(session) ? topOf(parents.get(session)) : session);

  function send(name, session, fields) {
    const who = { session_id: topOf(session), agent_id: parents.has(session) ? session : undefined };
    return run(settings.hooks[name][0], { ...who, hook_event_name: name, cwd: directory, ...fields });
  }

  function report(...event) {
    reported = reported.then(() => send(...event));
  }

  function close(id) {
    const call = open.get(id);
    open.delete(id);
    return call;
  }

  return {
    async "chat.message"({ sessionID }, { message, parts }) {
      if (parents.has(sessionID)) return;
      await reported;
      const texts = parts.filter((part) => part.type === "text" && !part.synthetic);
      const prompt = texts.map((part) => part.text).join("\n");
      const model = message.model?.modelID;
      const { additionalContext: text } = await send("UserPromptSubmit", sessionID, { prompt, model });
      const last = parts.at(-1);
      if (!text || !last) return;
      const id = `${last.id}0`; // parts are ordered by their ids
      parts.push({ id, sessionID, messageID: message.id, type: "text", synthetic: true, text });
    },

    async "tool.execute.before"({ tool, sessionID, callID }, { args }) {
      await reported;
      const call = { tool_name: tool, tool_input: args, tool_use_id: callID };
      const answer = await send("PreToolUse", sessionID, call);
      if (answer.permissionDecision === "deny") throw new Error(answer.permissionDecisionReason);
      open.set(callID, call);
    },

    async "shell.env"({ sessionID }, { env }) {
      if (sessionID) env.OPENCODE_SESSION_ID = topOf(sessionID);
    },

    async "tool.execute.after"({ sessionID, callID }, result) {
      const call = close(callID);
      if (!call) return;
      const { exit, sessionId } = result?.metadata ?? {}; // a command that was ended has the status null
      const stdout = result?.output ?? JSON.stringify(result?.content);
      const tool_response = { stdout, exit_code: exit, interrupted: exit === null, agentId: sessionId };
      const { additionalContext: text } = await send("PostToolUse", sessionID, { ...call, tool_response });
      if (!text || !result) return;
      if (Array.isArray(result.content)) result.content.push({ type: "text", text }); // of an MCP tool
      else result.output += `\n\n${text}`;
    },

    async event({ event: { type, properties } }) {
      const { info, part, sessionID } = properties ?? {};
      if (type === "session.created" && info.parentID) parents.set(info.id, info.parentID);
      if (type === "session.idle" && !parents.has(sessionID)) report("Stop", sessionID);
      if (part?.state?.status === "error" && open.has(part.callID)) {
        const failure = { error: part.state.error, is_interrupt: part.state.metadata?.interrupted };
        report("PostToolUseFailure", part.sessionID, { ...close(part.callID), ...failure });
      }
    },

    dispose: () => reported,
  };
};

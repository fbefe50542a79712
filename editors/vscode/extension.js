// Starts `typedtd lsp`. VS Code does not load this in a workspace that is not trusted.

const os = require("node:os");
const vscode = require("vscode");
const { LanguageClient } = require("vscode-languageclient/node");

let client;

// The setting's scope is "machine", so a workspace's own settings cannot choose the program.
function program() {
  const folder = vscode.workspace.workspaceFolders?.[0]?.uri.fsPath ?? os.homedir();
  const path = vscode.workspace.getConfiguration("typedtd").get("path");
  return path.replaceAll("${workspaceFolder}", () => folder);
}

// F2 goes to one language server only, which may be another one.
async function renameField(editor) {
  const { document, selection } = editor;
  const place = client.code2ProtocolConverter.asTextDocumentPositionParams(document, selection.active);
  const range = await client.sendRequest("textDocument/prepareRename", place);
  if (!range) throw new Error("There is no record's field at the cursor");
  const value = document.getText(client.protocol2CodeConverter.asRange(range));
  const newName = await vscode.window.showInputBox({ prompt: "The field's new name", value });
  if (!newName) return;
  const edit = await client.sendRequest("textDocument/rename", { ...place, newName });
  await vscode.workspace.applyEdit(await client.protocol2CodeConverter.asWorkspaceEdit(edit));
}

exports.activate = async (context) => {
  const server = { command: program(), args: ["lsp"], options: { cwd: os.homedir() } };
  const documentSelector = [{ scheme: "file", language: "python" }];
  client = new LanguageClient("typedtd", server, { documentSelector });
  context.subscriptions.push(
    vscode.commands.registerCommand("typedtd.renameField", () => {
      const editor = vscode.window.activeTextEditor;
      return editor && renameField(editor);
    }),
  );
  await client.start();
};

exports.deactivate = () => client?.stop();

"""The protocol: which messages the server takes, and who answers each."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from lsprotocol import types
from pygls import uris
from pygls.exceptions import JsonRpcException
from pygls.lsp.server import LanguageServer

from .._base.errors import plural
from .._dryrun import Job, Report
from .._version import __version__
from .completion import completions, signature
from .consent import Consent, Planner
from .findings import Findings
from .reading.workspace import Workspace
from .renaming import CannotRename, Renaming
from .runs import Runs
from .text import Text

_MOST_DOUBTS_SHOWN = 10


def serve(planner: Planner, incoming: BinaryIO, outgoing: BinaryIO) -> None:
    """Answer an editor until it leaves."""
    # pygls applies a partial change by `str.splitlines`, which knows more line ends than editors.
    whole = types.TextDocumentSyncKind.Full
    server = LanguageServer("typedtd", __version__, text_document_sync_kind=whole)
    session = _Session(server, planner)
    keys = types.CompletionOptions(trigger_characters=['"', "'", "."])
    calls = types.SignatureHelpOptions(trigger_characters=["(", ","])
    features: list[tuple[str, Any, Any]] = [
        (types.TEXT_DOCUMENT_DID_OPEN, None, session.opened),
        (types.TEXT_DOCUMENT_DID_CHANGE, None, session.changed),
        (types.TEXT_DOCUMENT_DID_SAVE, None, session.saved),
        (types.TEXT_DOCUMENT_DID_CLOSE, None, session.closed),
        (types.TEXT_DOCUMENT_HOVER, None, session.hover),
        (types.TEXT_DOCUMENT_INLAY_HINT, None, session.hints),
        (types.TEXT_DOCUMENT_COMPLETION, keys, session.complete),
        (types.TEXT_DOCUMENT_SIGNATURE_HELP, calls, session.signature),
        (types.TEXT_DOCUMENT_PREPARE_RENAME, None, session.prepare_rename),
        (types.TEXT_DOCUMENT_RENAME, None, session.rename),
    ]
    for method, options, handler in features:
        function = _as_function(handler)
        is_slow = method == types.TEXT_DOCUMENT_RENAME  # it reads the whole workspace
        server.feature(method, options)(server.thread()(function) if is_slow else function)
    server.start_io(incoming, outgoing)


def _as_function(method: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """pygls sets attributes on a handler, which a bound method refuses."""
    return lambda params: method(params)


def _path(uri: str) -> Path:
    return Path(uris.to_fs_path(uri) or uri).resolve()


class _Session:
    """One editor's open files, and what is known about them."""

    def __init__(self, server: LanguageServer, planner: Planner) -> None:
        self._server = server
        self._saved: dict[str, str] = {}
        """Each open file's text, as it was when it was opened or last saved."""
        self._findings: dict[str, Findings] = {}
        self._runs = Runs(self._plan, self._deliver)
        self._consent = Consent(server, planner, lambda: self._runs.request(self._saved))

    @property
    def _encoding(self) -> str:
        encoding = self._server.workspace.position_encoding
        return str(getattr(encoding, "value", encoding))

    def _text(self, uri: str) -> Text:
        return Text(self._server.workspace.get_text_document(uri).source, self._encoding)

    def _roots(self) -> list[Path]:
        """As the editor spells them."""
        workspace = self._server.workspace
        given = [folder.uri for folder in workspace.folders.values()] or [workspace.root_uri]
        return [Path(path) for uri in given if uri and (path := uris.to_fs_path(uri))]

    def _workspace(self) -> Workspace:
        documents = list(self._server.workspace.text_documents.values())
        opened = {_path(document.uri): document.source for document in documents}
        return Workspace([root.resolve() for root in self._roots()], opened)

    def _uri(self, path: Path) -> str:
        """A file's name for the editor, which may reach it through a link."""
        for document in list(self._server.workspace.text_documents.values()):
            if _path(document.uri) == path:
                return str(document.uri)
        root = next(root for root in self._roots() if path.is_relative_to(root.resolve()))
        return (root / path.relative_to(root.resolve())).as_uri()

    # Dry runs

    def opened(self, params: types.DidOpenTextDocumentParams) -> None:
        if (uri := params.text_document.uri).startswith("file:"):
            self._saved[uri] = params.text_document.text
            self._runs.request([uri])

    def changed(self, params: types.DidChangeTextDocumentParams) -> None:
        uri = params.text_document.uri
        if uri in self._findings and self._findings[uri].diagnostics(self._findings[uri].text):
            self._publish(uri)

    def saved(self, params: types.DidSaveTextDocumentParams) -> None:
        """The other open files run too, afterwards, as they may import this one."""
        if (uri := params.text_document.uri) in self._saved:
            self._saved[uri] = self._text(uri).source
            self._runs.request(dict.fromkeys([uri, *self._saved]))

    def closed(self, params: types.DidCloseTextDocumentParams) -> None:
        self._saved.pop(uri := params.text_document.uri, None)
        self._runs.drop([uri])
        self._forget(uri)

    def _plan(self, uri: str) -> Job | None:
        if (job := self._consent.job(_path(uri), self._saved[uri])) is None:
            self._forget(uri)
        return job and job._replace(traces=True)

    def _forget(self, uri: str) -> None:
        if self._findings.pop(uri, None):
            self._publish(uri)

    def _deliver(self, uri: str, job: Job, report: Report) -> None:
        self._findings[uri] = Findings(Text(job.source, self._encoding), report)
        self._publish(uri)
        hints = getattr(self._server.client_capabilities.workspace, "inlay_hint", None)
        if hints and hints.refresh_support:
            self._server.workspace_inlay_hint_refresh(None)

    def _publish(self, uri: str) -> None:
        found = self._findings[uri].diagnostics(self._text(uri)) if uri in self._findings else []
        self._server.text_document_publish_diagnostics(types.PublishDiagnosticsParams(uri, found))

    def hover(self, params: types.HoverParams) -> types.Hover | None:
        findings = self._findings.get(uri := params.text_document.uri)
        return findings.hover(self._text(uri), params.position) if findings else None

    def hints(self, params: types.InlayHintParams) -> list[types.InlayHint]:
        findings = self._findings.get(uri := params.text_document.uri)
        return findings.hints(self._text(uri), params.range) if findings else []

    # From the syntax alone

    def complete(self, params: types.CompletionParams) -> list[types.CompletionItem]:
        uri = params.text_document.uri
        return completions(self._workspace(), _path(uri), self._text(uri), params.position)

    def signature(self, params: types.SignatureHelpParams) -> types.SignatureHelp | None:
        uri = params.text_document.uri
        return signature(self._workspace(), _path(uri), self._text(uri), params.position)

    def _renaming(self, params: types.PrepareRenameParams | types.RenameParams) -> Renaming | None:
        path = _path(params.text_document.uri)
        return Renaming.at(self._workspace(), path, params.position, self._encoding)

    def prepare_rename(self, params: types.PrepareRenameParams) -> types.Range | None:
        """Anything but a field is left to the editor's other server."""
        renaming = self._renaming(params)
        return self._text(params.text_document.uri).range(renaming.span) if renaming else None

    def rename(self, params: types.RenameParams) -> types.WorkspaceEdit | None:
        if (renaming := self._renaming(params)) is None:
            return None
        try:
            edits, doubts = renaming.to(params.new_name)
        except CannotRename as reason:
            raise JsonRpcException(str(reason), types.LSPErrorCodes.RequestFailed.value) from None
        if doubts:
            self._tell_of(doubts, renaming.old)
        return types.WorkspaceEdit({self._uri(path): found for path, found in edits.items()})

    def _tell_of(self, doubts: list[tuple[Path, int]], old: str) -> None:
        """A message has the first few, and the log has them all."""
        summary = (
            f"typedtd left `{old}` on {plural(len(doubts), 'line')} "
            "where it could not tell whether the field is meant:"
        )
        shown = ", ".join(f"{path.name}:{line}" for path, line in doubts[:_MOST_DOUBTS_SHOWN])
        more = ", and more in the server's log" * (len(doubts) > _MOST_DOUBTS_SHOWN)
        log = "\n".join([summary, *[f"{path}:{line}" for path, line in doubts]])
        warning = types.MessageType.Warning
        self._server.window_log_message(types.LogMessageParams(warning, log))
        self._server.window_show_message(
            types.ShowMessageParams(warning, f"{summary} {shown}{more}")
        )

-- Uses the server as a person would, and writes what it saw to seen.json.

local seen = {}

local function wait(what, condition)
  assert(vim.wait(300000, condition, 10), "waited in vain for " .. what)
end

local function go_to(pattern)
  vim.fn.cursor(1, 1)
  assert(vim.fn.search(pattern) > 0, pattern)
end

local function ask(method)
  local place = vim.lsp.util.make_position_params(0, "utf-8")
  return select(2, next(vim.lsp.buf_request_sync(0, method, place, 300000))).result
end

local function use()
  vim.cmd("edit loss.py")
  wait("an error", function() return #vim.diagnostic.get(0) > 0 end)
  local found = vim.diagnostic.get(0)[1]
  seen.underlined = vim.api.nvim_buf_get_text(0, found.lnum, found.col, found.end_lnum, found.end_col, {})
  if vim.lsp.inlay_hint then
    wait("a hint", function() return #vim.lsp.inlay_hint.get({ bufnr = 0 }) > 0 end)
    seen.hint = vim.lsp.inlay_hint.get({ bufnr = 0 })[1].inlay_hint.label
  end
  go_to("best =")
  seen.hover = ask("textDocument/hover").contents.value
  go_to([[step\["\zsq]])
  seen.keys = vim.tbl_map(function(item) return item.label end, ask("textDocument/completion"))

  vim.lsp.buf.rename("scores", { name = "typedtd" })
  wait("the rename", function() return vim.fn.search("scores", "nw") > 0 end)
  vim.cmd("%s/, keepdim=True//")
  vim.cmd("wall")
  wait("a clean run", function()
    go_to("best =")
    return ask("textDocument/hover") ~= nil and #vim.diagnostic.get(0) == 0
  end)
  seen.mended = ask("textDocument/hover").contents.value
end

seen.failure = select(2, pcall(use))
vim.fn.writefile({ vim.json.encode(seen) }, "seen.json")
vim.cmd("qall!")

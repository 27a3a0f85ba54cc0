-- Makes Orthanc act on fundusd's rejection notes, which it otherwise only stores.
-- It deletes the objects that a note references, if fundusd created them. It never deletes a photograph.
-- Add this file to "LuaScripts" in Orthanc's configuration.

local REJECTION_TITLES = { ["113001"] = true, ["113037"] = true }

local function DeleteRejectedInstances(tags)
  local title = (tags.ConceptNameCodeSequence or {})[1]
  if tags.Modality ~= "KO" or tags.Manufacturer ~= "fundusd" or not (title and REJECTION_TITLES[title.CodeValue]) then
    return
  end
  for _, item in ipairs(tags.ContentSequence or {}) do
    for _, reference in ipairs(item.ReferencedSOPSequence or {}) do
      for _, resource in ipairs(ParseJson(RestApiPost("/tools/lookup", reference.ReferencedSOPInstanceUID, true))) do
        if resource.Type == "Instance" then
          local rejected = ParseJson(RestApiGet(resource.Path .. "/simplified-tags", true))
          if rejected.Manufacturer == "fundusd" and rejected.StudyInstanceUID == tags.StudyInstanceUID then
            RestApiDelete(resource.Path, true)
          end
        end
      end
    end
  end
end

function OnStoredInstance(instanceId, tags, metadata, origin)
  DeleteRejectedInstances(tags)
end

-- Notes may have been stored before this script was installed.
function Initialize()
  local query = DumpJson({ Level = "Instance", Query = { Modality = "KO", Manufacturer = "fundusd" } }, true)
  for _, instanceId in ipairs(ParseJson(RestApiPost("/tools/find", query, true))) do
    DeleteRejectedInstances(ParseJson(RestApiGet("/instances/" .. instanceId .. "/simplified-tags", true)))
  end
end
